"""Many runs of one agent: what stands behind `Agent.map` and `Agent.imap`."""
