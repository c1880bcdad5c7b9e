TRANSPORT_LIBS += -libverbs
