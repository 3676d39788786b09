print('my gadget')
