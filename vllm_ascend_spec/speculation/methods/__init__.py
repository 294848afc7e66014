"""The methods that have weights: one folder for each, beside the code that they share."""
