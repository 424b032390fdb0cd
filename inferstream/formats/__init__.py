"""Records to requests, and outcomes to records. One file for each wire format."""
