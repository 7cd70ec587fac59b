"""The RNN transducer's joint and loss. The formulas are in csrc/transducer/transducer.h."""
