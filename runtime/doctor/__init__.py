"""What `omni doctor` examines and reports."""
