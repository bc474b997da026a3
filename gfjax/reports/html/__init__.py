"""report.html and its figures. Matplotlib is slow to import, so import these modules late."""
