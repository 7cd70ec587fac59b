"""What the fused optimizers, amp and the sharded optimizers share of a step."""
