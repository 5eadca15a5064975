"""3x3 convolutions of bytes by Winograd's minimal filtering, in integers and so exactly."""
