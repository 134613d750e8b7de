"""Changes to a graph that let a model run here, or run faster. Each gives an ordinary model."""
