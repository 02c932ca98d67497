"""How each recovering job gets room, and which borrowers give it up."""
