"""The steps of an export. `pipeline` puts them in order, and `foreign` has other frameworks'."""
