# PKG_CONFIG_PATH="$(allfold config --prefix)/lib/pkgconfig" make
OUT ?= sum

ALLFOLD := $(shell pkg-config --variable=allfold allfold)
CFLAGS += $(shell pkg-config --cflags nccl)
LDLIBS += $(shell pkg-config --libs nccl)

$(OUT): ../main.c ../sum.h | check-nccl
	$(CC) $(CFLAGS) -o $@ $< $(LDLIBS)

.PHONY: check-nccl
check-nccl:
	$(ALLFOLD) check $(shell pkg-config --variable=prefix nccl) --require '>=2.18, <3'
