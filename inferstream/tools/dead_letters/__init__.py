"""The requests that failed: finding them, showing them and sending them back."""
