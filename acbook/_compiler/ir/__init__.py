"""The intermediate representation: operations, programs, the builder and the optimisation passes."""
