"""Statistics measured on calibration audio: K-FAC factors, triplets and focus scores."""
