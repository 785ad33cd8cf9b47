from nnops.interop.rnn import cudnn as cudnn
