"""Feature encoding: from factorized columns to the arrays that a network reads."""
