"""The maths of unlearning: IFF-FCU's losses, mixup and FGMP, and what other methods compute."""
