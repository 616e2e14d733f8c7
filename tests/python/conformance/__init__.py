"""A case is a function of (api, device). Expected values never come from another call of the operator."""
