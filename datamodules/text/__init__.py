"""The records of the text tasks: questions, pairs, sequences and syntax trees."""
