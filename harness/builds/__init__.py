"""Finding other builds of a package on an index, and installing each in an environment of its own."""
