"""`peerlane doctor`: what keeps this machine from moving data fast and intact, and the remedies."""
