"""Running a network on real tokens only, and checking that it may be run so."""
