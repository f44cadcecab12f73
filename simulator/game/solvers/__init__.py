"""Solutions of a game that is given as arrays. Nothing here knows of names, runs or torch."""
