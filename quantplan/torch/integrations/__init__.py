"""What DDP, FSDP2, accelerate and PEFT need to work with packed layers."""
