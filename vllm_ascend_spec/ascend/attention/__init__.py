"""One folder for each kind of attention."""
