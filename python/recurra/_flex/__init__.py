"""FlexAttention: the user's `mask_mod` and `score_mod`, in a kernel that needs no compiler."""
