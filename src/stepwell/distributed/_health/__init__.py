"""Finding out which rank has failed. Other packages use `failure_detection` alone."""
