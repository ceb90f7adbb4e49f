"""What differs between DAP clients: capabilities, columns, settings and console output."""
