"""The settings and files of SA-DPM and of diffusers."""
