"""OOD detection and accuracy of convolutional networks trained on all of CIFAR-10."""
