"""What users call: a module for each command and each public function. The command line only parses for them."""
