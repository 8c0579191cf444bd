mod sharing;
