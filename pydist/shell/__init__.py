"""Process groups, devices, transports, files and locks: carries out what core decided."""
