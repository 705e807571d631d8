"""What runs inside a worker process. The kernel names these modules, and never imports them."""
