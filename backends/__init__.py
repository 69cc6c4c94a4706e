"""Memory spaces and their tensor handles, and a sub-package for each stack."""
