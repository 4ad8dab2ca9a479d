"""Pages to look at: each is one HTML file that works offline."""
