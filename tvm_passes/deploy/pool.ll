; The process's pool of threads, and the kernels' scratch memory. runtime/pool.py starts the threads,
; counts the callers, and has the same structures. This is LLVM's IR so that TVM itself can compile
; it, on a machine that has no C compiler.
;
; @launch, @allocate and @release take the place of TVM's own functions in every module. Outside a
; call of one of our models the thread has no seat, and they pass straight on to TVM's.

%Pool = type {
  i32,      ; 0: the cores that the process may use
  i32,      ; 1: the calls that are running, each of which has one of those cores
  i32,      ; 2: the workers that have been started
  i32,      ; 3: the key of a thread's seat
  ptr       ; 4: the workers
}
%Worker = type {
  i32,      ; 0: its state: 0 free, 1 held by a call, 2 has a part to do, 3 doing it
  i32,      ; 1: whether it is asleep
  i32,      ; 2: its own number
  i32,      ; 3: the number of its part
  ptr,      ; 4: the job
  ptr,      ; 5: the error, if its part failed
  i64,      ; 6: its part's status
  [11 x i64] ; 7: the semaphore that it sleeps on, and room up to two cache lines
}
; Scratch is taken and given back in nested order, so each depth keeps a block from call to call.
%Block = type { ptr, ptr, ptr, i64 } ; the next, the previous, the memory, its size
; What one thread of a call has. The call's seats lie side by side, and the caller's is the first.
%Seat = type {
  %Block,   ; 0: the head of its list, which has no memory
  ptr,      ; 1: the deepest block in use
  i32,      ; 2: the most threads that a loop may use
  [5 x i32]
}
%Parts = type { ptr, i32 }           ; TVM's: counters for barriers, and the number of parts
%Job = type { ptr, ptr, ptr, %Parts } ; the loop's function, its data, the seats

@pool = internal global %Pool zeroinitializer, align 64
@addresses = internal global [6 x ptr] [ptr @pool, ptr @call, ptr @work, ptr @launch, ptr @allocate, ptr @release]
@memory_error = private constant [12 x i8] c"MemoryError\00"

declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)
declare i32 @sched_yield()
declare i32 @sem_wait(ptr)
declare i32 @sem_post(ptr)
declare ptr @calloc(i64, i64)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)
declare i32 @llvm.smin.i32(i32, i32)
declare i32 @llvm.smax.i32(i32, i32)
declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)
declare i32 @TVMFFIObjectDecRef(ptr)
declare void @TVMFFIErrorMoveFromRaised(ptr)
declare void @TVMFFIErrorSetRaised(ptr)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)
declare i32 @TVMBackendParallelLaunch(ptr, ptr, i32)
declare ptr @TVMBackendAllocWorkspace(i32, i32, i64, i32, i32)
declare i32 @TVMBackendFreeWorkspace(i32, i32, ptr)

; The module's one function for TVM. It returns @addresses, as a whole number.
define i32 @__tvm_ffi_addresses(ptr %self, ptr %args, i32 %count, ptr %result) {
  store i32 1, ptr %result
  %content = getelementptr i64, ptr %result, i32 1
  store ptr @addresses, ptr %content
  ret i32 0
}

define internal ptr @own_seat() {
  %key = load i32, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 3)
  %seat = call ptr @pthread_getspecific(i32 %key)
  ret ptr %seat
}

define internal void @set_seat(ptr %seat) {
  %key = load i32, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 3)
  call i32 @pthread_setspecific(i32 %key, ptr %seat)
  ret void
}

; With all its scratch free, which a kernel that failed does not see to.
define internal void @take_seat(ptr %seat) {
  %deepest = getelementptr %Seat, ptr %seat, i32 0, i32 1
  store ptr %seat, ptr %deepest
  call void @set_seat(ptr %seat)
  ret void
}

define internal i32 @callers() {
  %count = load atomic i32, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 1) monotonic, align 4
  %at_least_one = call i32 @llvm.smax.i32(i32 %count, i32 1)
  ret i32 %at_least_one
}

; The cores that no caller is on. Only workers with a number below this may run.
define internal i32 @spare_cores() {
  %cores = load atomic i32, ptr @pool monotonic, align 4
  %callers = call i32 @callers()
  %spare = sub i32 %cores, %callers
  ret i32 %spare
}

; Calls a function of TVM's from the first of %seats.
define internal i32 @call(ptr %seats, ptr %function, ptr %args, i32 %count, ptr %result) {
  %outer = call ptr @own_seat()
  call void @take_seat(ptr %seats)
  %status = call i32 @TVMFFIFunctionCall(ptr %function, ptr %args, i32 %count, ptr %result)
  call void @set_seat(ptr %outer)
  ret i32 %status
}

define internal i32 @do_part(ptr %job, i32 %part) {
  %function = load ptr, ptr %job
  %data.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %data = load ptr, ptr %data.at
  %parts = getelementptr %Job, ptr %job, i32 0, i32 3
  %status = call i32 %function(i32 %part, ptr %parts, ptr %data)
  ret i32 %status
}

; A worker's thread. With nothing to do it yields 2000 times, which is under a millisecond and
; outlasts most gaps in a call, and then sleeps. It sleeps at once if a caller needs its core.
define internal ptr @work(ptr %self) {
entry:
  %asleep = getelementptr %Worker, ptr %self, i32 0, i32 1
  %number.at = getelementptr %Worker, ptr %self, i32 0, i32 2
  %part.at = getelementptr %Worker, ptr %self, i32 0, i32 3
  %job.at = getelementptr %Worker, ptr %self, i32 0, i32 4
  %error.at = getelementptr %Worker, ptr %self, i32 0, i32 5
  %status.at = getelementptr %Worker, ptr %self, i32 0, i32 6
  %semaphore = getelementptr %Worker, ptr %self, i32 0, i32 7
  %number = load i32, ptr %number.at
  br label %look
look:
  %spins = phi i32 [0, %entry], [%more, %spin], [0, %drowse], [0, %sleep], [0, %claim], [0, %done]
  %state = load atomic i32, ptr %self monotonic, align 4
  %has_part = icmp eq i32 %state, 2
  br i1 %has_part, label %claim, label %idle
idle:
  %spare = call i32 @spare_cores()
  %has_core = icmp slt i32 %number, %spare
  %is_early = icmp slt i32 %spins, 2000
  %stays_up = and i1 %has_core, %is_early
  br i1 %stays_up, label %spin, label %drowse
spin:
  call i32 @sched_yield()
  %more = add i32 %spins, 1
  br label %look
drowse:
  ; @post writes the state and then reads this flag, so one of the two sees the other.
  store atomic i32 1, ptr %asleep seq_cst, align 4
  %last = load atomic i32, ptr %self seq_cst, align 4
  %got_part = icmp eq i32 %last, 2
  br i1 %got_part, label %look, label %sleep
sleep:
  call i32 @sem_wait(ptr %semaphore)
  br label %look
claim:
  %swap = cmpxchg ptr %self, i32 2, i32 3 acquire monotonic
  %is_mine = extractvalue { i32, i1 } %swap, 1
  br i1 %is_mine, label %run, label %look
run:
  %part = load i32, ptr %part.at
  %job = load ptr, ptr %job.at
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %seats = load ptr, ptr %seats.at
  %seat = getelementptr %Seat, ptr %seats, i32 %part
  call void @take_seat(ptr %seat)
  %status = call i32 @do_part(ptr %job, i32 %part)
  store i32 %status, ptr %status.at
  %is_good = icmp eq i32 %status, 0
  br i1 %is_good, label %done, label %failed
failed:
  call void @TVMFFIErrorMoveFromRaised(ptr %error.at)
  br label %done
done:
  store atomic i32 1, ptr %self release, align 4
  br label %look
}

; Holds up to %wanted free workers, lists them in %held, and returns how many.
define internal i32 @hold(ptr %held, i32 %wanted) {
entry:
  %started = load atomic i32, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 2) acquire, align 4
  %workers = load ptr, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 4)
  %spare = call i32 @spare_cores()
  %end = call i32 @llvm.smin.i32(i32 %started, i32 %spare)
  br label %next
next:
  %i = phi i32 [0, %entry], [%i.next, %try]
  %count = phi i32 [0, %entry], [%count.next, %try]
  %has_more = icmp slt i32 %i, %end
  %wants_more = icmp slt i32 %count, %wanted
  %goes_on = and i1 %has_more, %wants_more
  br i1 %goes_on, label %try, label %exit
try:
  %worker = getelementptr %Worker, ptr %workers, i32 %i
  %slot = getelementptr ptr, ptr %held, i32 %count
  store ptr %worker, ptr %slot
  %swap = cmpxchg ptr %worker, i32 0, i32 1 acquire monotonic
  %was_free = extractvalue { i32, i1 } %swap, 1
  %gain = zext i1 %was_free to i32
  %count.next = add i32 %count, %gain
  %i.next = add i32 %i, 1
  br label %next
exit:
  ret i32 %count
}

define internal void @post(ptr %worker, ptr %job, i32 %part) {
entry:
  %part.at = getelementptr %Worker, ptr %worker, i32 0, i32 3
  store i32 %part, ptr %part.at
  %job.at = getelementptr %Worker, ptr %worker, i32 0, i32 4
  store ptr %job, ptr %job.at
  store atomic i32 2, ptr %worker seq_cst, align 4
  %asleep.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %asleep = atomicrmw xchg ptr %asleep.at, i32 0 seq_cst
  %is_awake = icmp eq i32 %asleep, 0
  br i1 %is_awake, label %exit, label %wake
wake:
  %semaphore = getelementptr %Worker, ptr %worker, i32 0, i32 7
  call i32 @sem_post(ptr %semaphore)
  br label %exit
exit:
  ret void
}

; Sees a worker's part done, frees the worker, and returns the part's status. A part that has not
; begun, as when another process has that core, is done here.
define internal i32 @join(ptr %worker, ptr %job, i32 %part) {
entry:
  %swap = cmpxchg ptr %worker, i32 2, i32 0 release monotonic
  %had_not_begun = extractvalue { i32, i1 } %swap, 1
  br i1 %had_not_begun, label %take_back, label %look
take_back:
  %own = call i32 @do_part(ptr %job, i32 %part)
  ret i32 %own
look:
  %state = load atomic i32, ptr %worker acquire, align 4
  %is_done = icmp eq i32 %state, 1
  br i1 %is_done, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %look
done:
  %status.at = getelementptr %Worker, ptr %worker, i32 0, i32 6
  %status = load i32, ptr %status.at
  %is_good = icmp eq i32 %status, 0
  br i1 %is_good, label %exit, label %failed
failed:
  %error.at = getelementptr %Worker, ptr %worker, i32 0, i32 5
  %error = load ptr, ptr %error.at
  call void @TVMFFIErrorSetRaised(ptr %error)
  call i32 @TVMFFIObjectDecRef(ptr %error)
  br label %exit
exit:
  store atomic i32 0, ptr %worker release, align 4
  ret i32 %status
}

; Runs a parallel loop in as many parts as there are threads to be had just now: the caller, and
; workers up to its fair share of the cores. A loop that asks for a number of parts is TVM's to run.
define internal i32 @launch(ptr %function, ptr %data, i32 %asked) {
entry:
  %job = alloca %Job
  %seat = call ptr @own_seat()
  %is_ours = icmp ne ptr %seat, null
  %takes_any = icmp eq i32 %asked, 0
  %stays = and i1 %is_ours, %takes_any
  br i1 %stays, label %share, label %pass_on
pass_on:
  %theirs = call i32 @TVMBackendParallelLaunch(ptr %function, ptr %data, i32 %asked)
  ret i32 %theirs
share:
  %threads.at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %threads = load i32, ptr %threads.at
  %cores = load atomic i32, ptr @pool monotonic, align 4
  %callers = call i32 @callers()
  %others = sub i32 %cores, 1
  %fair = sdiv i32 %others, %callers
  %allowed = sub i32 %threads, 1
  %wanted = call i32 @llvm.smin.i32(i32 %allowed, i32 %fair)
  %room = call i32 @llvm.smax.i32(i32 %wanted, i32 1)
  %held = alloca ptr, i32 %room
  %helpers = call i32 @hold(ptr %held, i32 %wanted)
  %parts = add i32 %helpers, 1
  ; TVM's barrier has a cache line for each part.
  %counters = alloca [64 x i8], i32 %parts, align 8
  %parts.wide = zext i32 %parts to i64
  %counter_bytes = mul i64 %parts.wide, 64
  call ptr @memset(ptr %counters, i32 0, i64 %counter_bytes)
  %job.0 = insertvalue %Job undef, ptr %function, 0
  %job.1 = insertvalue %Job %job.0, ptr %data, 1
  %job.2 = insertvalue %Job %job.1, ptr %seat, 2
  %job.3 = insertvalue %Job %job.2, ptr %counters, 3, 0
  %job.4 = insertvalue %Job %job.3, i32 %parts, 3, 1
  store %Job %job.4, ptr %job
  br label %posting
posting:
  %i = phi i32 [0, %share], [%i.next, %post]
  %has_more = icmp slt i32 %i, %helpers
  br i1 %has_more, label %post, label %own_part
post:
  %to.at = getelementptr ptr, ptr %held, i32 %i
  %to = load ptr, ptr %to.at
  %i.next = add i32 %i, 1
  call void @post(ptr %to, ptr %job, i32 %i.next)
  br label %posting
own_part:
  %first = call i32 @do_part(ptr %job, i32 0)
  br label %joining
joining:
  %j = phi i32 [0, %own_part], [%j.next, %join]
  %status = phi i32 [%first, %own_part], [%status.next, %join]
  %is_waiting = icmp slt i32 %j, %helpers
  br i1 %is_waiting, label %join, label %exit
join:
  %from.at = getelementptr ptr, ptr %held, i32 %j
  %from = load ptr, ptr %from.at
  %j.next = add i32 %j, 1
  %other = call i32 @join(ptr %from, ptr %job, i32 %j.next)
  %status.next = or i32 %status, %other
  br label %joining
exit:
  ret i32 %status
}

define internal ptr @allocate(i32 %device, i32 %id, i64 %bytes, i32 %code, i32 %bits) {
entry:
  %seat = call ptr @own_seat()
  %is_ours = icmp ne ptr %seat, null
  br i1 %is_ours, label %deeper, label %pass_on
pass_on:
  %theirs = call ptr @TVMBackendAllocWorkspace(i32 %device, i32 %id, i64 %bytes, i32 %code, i32 %bits)
  ret ptr %theirs
deeper:
  %deepest.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %deepest = load ptr, ptr %deepest.at
  %next = load ptr, ptr %deepest
  %is_last = icmp eq ptr %next, null
  br i1 %is_last, label %new_block, label %measure
new_block:
  %new = call ptr @calloc(i64 1, i64 32)
  %has_none = icmp eq ptr %new, null
  br i1 %has_none, label %failed, label %append
append:
  store ptr %new, ptr %deepest
  %previous.at = getelementptr %Block, ptr %new, i32 0, i32 1
  store ptr %deepest, ptr %previous.at
  br label %measure
measure:
  %block = phi ptr [%next, %deeper], [%new, %append]
  %memory.at = getelementptr %Block, ptr %block, i32 0, i32 2
  %size.at = getelementptr %Block, ptr %block, i32 0, i32 3
  %old = load ptr, ptr %memory.at
  %size = load i64, ptr %size.at
  %fits = icmp ult i64 %bytes, %size
  br i1 %fits, label %give, label %grow
grow:
  call void @free(ptr %old)
  %last_byte = or i64 %bytes, 4095
  %pages = add i64 %last_byte, 1
  %grown = call ptr @aligned_alloc(i64 64, i64 %pages)
  %is_full = icmp eq ptr %grown, null
  %grown_size = select i1 %is_full, i64 0, i64 %pages
  store ptr %grown, ptr %memory.at
  store i64 %grown_size, ptr %size.at
  br i1 %is_full, label %failed, label %give
give:
  %memory = phi ptr [%old, %measure], [%grown, %grow]
  store ptr %block, ptr %deepest.at
  ret ptr %memory
failed:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @memory_error, ptr @memory_error)
  ret ptr null
}

define internal i32 @release(i32 %device, i32 %id, ptr %memory) {
entry:
  %seat = call ptr @own_seat()
  %is_ours = icmp ne ptr %seat, null
  br i1 %is_ours, label %shallower, label %pass_on
pass_on:
  %theirs = call i32 @TVMBackendFreeWorkspace(i32 %device, i32 %id, ptr %memory)
  ret i32 %theirs
shallower:
  %deepest.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %deepest = load ptr, ptr %deepest.at
  %previous.at = getelementptr %Block, ptr %deepest, i32 0, i32 1
  %previous = load ptr, ptr %previous.at
  store ptr %previous, ptr %deepest.at
  ret i32 0
}
