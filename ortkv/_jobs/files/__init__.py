"""Input and output files as people save them: arrays, tables and meshes."""
