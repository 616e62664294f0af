"""Methods that penalize changes to the weights that earlier tasks depend on."""
