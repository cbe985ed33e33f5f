"""What users' functions and objects consist of: code, constants, files and random generators."""
