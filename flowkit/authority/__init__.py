"""What a step may do: capability ceilings and effect envelopes, as pure values."""
