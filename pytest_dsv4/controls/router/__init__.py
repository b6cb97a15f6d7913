"""The router's faults, and its legal variants."""
