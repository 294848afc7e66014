"""One record a method, and one a model family. Every process reads these, so they stay light."""
