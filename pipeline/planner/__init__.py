"""From a `Config` to a `Plan`: devices, cores, measurements, cuts and wires."""
