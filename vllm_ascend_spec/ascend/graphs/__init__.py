"""The graphs of a decode step: their shapes, their input buffers, their capture and replay."""
