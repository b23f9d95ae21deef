"""What FSDP2, distributed checkpoints and collectives need. A first reading can leave it out."""
