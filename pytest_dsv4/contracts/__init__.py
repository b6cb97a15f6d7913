"""One folder for each contract, and beside them the modules that contracts share."""
