"""certify(): proved radii, by bound propagation through the graph or by randomised smoothing."""
