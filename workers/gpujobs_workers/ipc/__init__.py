"""What passes between the front end and a worker."""
