mod caches;
mod sharing;
