"""What differs between devices and between operating systems. Nothing else in Treadle asks which it is on."""
