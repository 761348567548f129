"""What every request passes through: authentication, limits and the access log."""
