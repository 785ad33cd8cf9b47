from nnops.interop.rnn import layout as layout
