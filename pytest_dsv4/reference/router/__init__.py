"""The fused MoE router, in Triton, and the policy that launches it."""
